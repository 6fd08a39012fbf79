# The cached tier on MSRS, whose frames are 320 pixels wide.
base: [dinov2-cached, msrs-data]
image_width: 448
