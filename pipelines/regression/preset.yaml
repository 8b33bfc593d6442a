# A number for each slide, such as an HRD score. This study is not from the paper.
adapts_to_cohort: true
params:
  data: {task: regression}
  views: {}
  train: {seeds: [3407, 2027, 17]}
  evaluate: {}

full:
  train: {objectives: [reference, deletion, matched, worst, matched+cvar+teacher], batch_size: 8}

simulated:
  data:
    features: work/prepared/simulated/features
    labels: work/prepared/simulated/labels.csv
  train: {seeds: [3407, 2027], alphas: [0.25, 1], epochs: 12, batch_size: 8, learning_rate: 0.005, hidden: 32, attention: 16}
  evaluate: {threshold: 42}

cohort: {kind: regression, slides: 300}
