# Plain MIC on MSRS, with DINOv2-S and LoRA.
base: [small-dinov2, msrs-data]
method: mic
retention: none
