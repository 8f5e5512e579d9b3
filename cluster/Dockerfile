# The image for kuberay.yaml. From the root of a clone:
#   docker build -f cluster/Dockerfile -t sharded:latest .
FROM rayproject/ray:2.61.0-py311-cpu

COPY --chown=ray pyproject.toml README.md _sharded_xarray.py /tmp/source/
COPY --chown=ray sharded /tmp/source/sharded
RUN pip install --no-cache-dir "/tmp/source[netcdf]"

ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
