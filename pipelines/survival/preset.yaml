# The time to an event, such as overall survival. This study is not from the paper.
adapts_to_cohort: true
params:
  data: {task: survival}
  views: {}
  train: {seeds: [3407, 2027, 17]}
  evaluate: {}

full:
  train: {objectives: [reference, deletion, matched, worst, matched+cvar+teacher], batch_size: 8}

simulated:
  data:
    features: work/prepared/simulated/features
    labels: work/prepared/simulated/labels.csv
    time_column: months
    event_column: died
  train: {seeds: [3407, 2027], alphas: [0.25, 1], epochs: 12, batch_size: 8, learning_rate: 0.005, hidden: 32, attention: 16}

cohort: {kind: survival, slides: 400}
