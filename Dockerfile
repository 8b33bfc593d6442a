# Runs the study in /study. docs/study.md shows what to mount.
ARG BASE=python:3.14-slim
FROM ${BASE}

# Such as "[slides]", for a study that starts from slides.
ARG EXTRAS=""
COPY . /source
# DVC's cache goes under work/, because a hard link cannot cross mounts: anywhere else, each run
# would copy the feature store into it. Its file hashes are kept there too.
RUN python3 -m venv /opt/bagshift \
    && /opt/bagshift/bin/pip install --no-cache-dir -c /source/constraints.txt "/source${EXTRAS}" \
    && useradd --create-home --uid 1000 bagshift \
    && mkdir /study /study/results /study/mlruns /study/work \
    && cd /source \
    && cp -r .dvc .dvcignore data data.dvc dvc.yaml params.yaml /study \
    && cd /study \
    && /opt/bagshift/bin/dvc config --local core.no_scm true \
    && /opt/bagshift/bin/dvc config --local cache.dir /study/work/.local/dvc-cache \
    && /opt/bagshift/bin/dvc config --local core.site_cache_dir /study/work/.local/dvc-state \
    && rm -rf /source .dvc/tmp /var/tmp/dvc \
    && chmod -R a+rwX /study

# Any uid may be given with --user, so that it owns what it writes to the mounts.
ENV PATH=/opt/bagshift/bin:$PATH HOME=/tmp USER=bagshift
USER 1000
WORKDIR /study
CMD ["dvc", "repro"]
