# `check` describes the user's files by their content in work/inputs.json, with the versions of
# BagShift and torch that affect each step. Stages read its entries as parameters, so dvc.lock holds
# no path or file time, and a clone runs from a pulled store.
#
# Outputs persist, and a stage replaces its own only once it has succeeded. The feature stores are
# the exception, since DVC would copy them: `ingest` backs them up with hard links instead.
params: [params.yaml]

stages:
  check:
    desc: Validate params.yaml, and describe the inputs.
    cmd: bagshift stage check
    always_changed: true
    deps: [data]
    outs:
      - work/inputs.json: &kept {persist: true}

  prepare:
    desc: Simulate a cohort, or extract features from slides, if the study asks for either.
    cmd: bagshift stage prepare
    params:
      - work/inputs.json: [preparation]
    outs:
      - work/prepared/made.json: {persist: true, cache: false}

  ingest:
    desc: Check every file, and build the feature stores.
    cmd: bagshift stage ingest
    deps: [work/prepared/made.json]
    params:
      - split.per
      - work/inputs.json: [cohorts]
    outs:
      - work/store
      - work/external
      - work/targets: *kept

  split:
    desc: Split by patient, honouring a split that the labels give, and keep the columns in use.
    cmd: bagshift stage split
    deps: [work/prepared/made.json, work/store, work/external, work/targets]
    params:
      - split
      - work/inputs.json: [cohorts, splitting]
    outs:
      - work/columns: *kept
      - work/split.csv: *kept

  annotate:
    desc: Store the test slides' lesions and evidence labels. Only evaluate reads them.
    cmd: bagshift stage annotate
    deps: [work/prepared/made.json, work/store, work/external, work/split.csv]
    params:
      - evaluate.groups
      - work/inputs.json: [test_labels, audit.version]
    outs:
      - work/lesions: *kept

  train:
    desc: Run the Optuna sweep, training each run that has no checkpoint yet, live in MLflow.
    cmd: bagshift stage train
    deps: [work/store, work/targets, work/split.csv, work/columns]
    params:
      - train
      - views
      - work/inputs.json: [cohorts, training]
    outs:
      - work/checkpoints: *kept
      - work/runs.json: *kept

  select:
    desc: Choose alpha, any other swept setting and the seed, on validation slides only.
    cmd: bagshift stage select
    deps: [work/store, work/targets, work/split.csv, work/runs.json]
    params:
      - select
      - train
      - views
      - work/inputs.json: [training, audit.version]
    outs:
      - work/selection.json: *kept

  evaluate:
    desc: Audit the choice on held-out slides, compare the others with it, and log the metrics.
    cmd: bagshift stage evaluate
    deps:
      - work/store
      - work/external
      - work/targets
      - work/split.csv
      - work/columns
      - work/lesions
      - work/runs.json
      - work/selection.json
    params:
      - name
      - evaluate
      - views
      - work/inputs.json: [cohorts, audit]
    outs:
      - work/predictions: *kept
      - work/evaluation: *kept
      - results/rule: *kept
      - results/model: *kept
    metrics:
      - results/metrics.json: *kept
    plots:
      - results/plots/response.csv:
          <<: *kept
          template: bar_horizontal
          x: estimate
          y: selector
          x_label: change in the primary metric
      - results/plots/alpha.csv:
          <<: *kept
          x: alpha
          y: validation
          y_label: validation policy mean

  report:
    desc: Write the pages, figures and tables.
    cmd: bagshift stage report
    deps: [work/evaluation]
    params:
      - work/inputs.json: [audit.bagshift]
    outs:
      - results/report.html: *kept
      - results/audit: *kept
      - results/external: *kept
      - results/objectives: *kept
      - results/adaptive: *kept

  register:
    desc: Register the candidate, and fail if a gate did not pass.
    cmd: bagshift stage register
    always_changed: true
    deps: [results/audit, results/rule, work/checkpoints, work/runs.json]
    params: [name]
