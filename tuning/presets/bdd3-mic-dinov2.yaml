# Plain MIC on BDD-3, with DINOv2-S and LoRA.
base: [small-dinov2, bdd3-data]
method: mic
retention: none
