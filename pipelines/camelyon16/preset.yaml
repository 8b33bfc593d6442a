# Metastasis in lymph nodes, with lesion outlines that only the evaluation reads.
params:
  data: {classes: [Normal, Tumor]}
  views: {budget: 128}
  evaluate:
    aggregation: [1, 2, 3, 5, 10, 20]
    components: [1, 2, 3, 5, 10]
    stage: stage
    mean_prediction: true
    in_full: [reference]

# The challenge names no patients, so with its own slide ids, and only then, each slide counts as one.
challenge_table: {columns: [label], id_pattern: "(?i)(normal|tumor|test)_[0-9]{3}"}

hints:
  annotations: >-
    Without --annotations (data.annotations in params.yaml), lesion retention is left out.

full:
  train: {objectives: [reference, deletion, matched, worst], batch_size: 8}

simulated:
  data:
    features: work/prepared/simulated/features
    labels: work/prepared/simulated/labels.csv
    annotations: work/prepared/simulated/annotations
  train: {seeds: [3407, 2027, 17], alphas: [0.25, 1], epochs: 15, batch_size: 8, learning_rate: 0.005, hidden: 32, attention: 16}
  evaluate: {scan: {size: 128}}

cohort: {kind: focal, slides: 300}
