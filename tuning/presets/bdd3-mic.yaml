# Plain MIC on BDD-3, with ResNet-18.
base: [small, bdd3-data]
method: {name: mic}
retention: none
