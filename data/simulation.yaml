kind: graded
slides: 500
features: 32
seed: 0
shuffle_coords: false
