# The cached tier on BDD-3.
base: [dinov2-cached, bdd3-data]
