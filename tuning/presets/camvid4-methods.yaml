# `refign` is omitted, because the real dusk frames have no clear references.
base: camvid4
retention: none
agent: none
sweep:
  method: [source-only, dacs, daformer, mic, vblc, advent, muhdi]
