# Plain MIC on MSRS, with ResNet-18.
base: [small, msrs-data]
method: {name: mic, thing_classes: [car, person, bike, cone]}
retention: none
