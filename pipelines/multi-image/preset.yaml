# Diagnosis from a few ordinary images a case, with one model per hospital.
params:
  data:
    label_column: diagnosis
    exclude: {several_labels: true, classes_under: 50}
  split: {folds: 5, per: hospital}
  views: {budget: 1, policies: [keep(0.5), budget(1)]}
  train: {epochs: 30, hidden: 256, attention: 256, class_weights: true}
  evaluate:
    selectors: [evidence(positive), evidence(negative), evidence(random)]
    bootstrap: 10000
    strata: [hospital, label]
    by: [hospital]
    mean_prediction: true
    in_full: [reference]

hints:
  evidence: Without --evidence, the evidence selectors are off.

full:
  train: {objectives: [reference, deletion, matched]}

simulated:
  data:
    features: work/prepared/simulated/features
    labels: work/prepared/simulated/labels.csv
    evidence: work/prepared/simulated/evidence.csv
  train: {seeds: [3407, 2027], alphas: [0.25, 1], epochs: 6, batch_size: 16, learning_rate: 0.01, hidden: 32, attention: 16}
  evaluate: {bootstrap: 2000}

cohort: {kind: images, slides: 600}
