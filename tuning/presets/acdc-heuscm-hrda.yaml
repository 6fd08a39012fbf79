base: [acdc-heuscm, hrda]
