# Build from the repository's root: docker build -f concourse-resource/Dockerfile -t whywait-resource .
FROM python:3.13-slim AS build
COPY constraints.txt /source/
COPY client /source/client/
COPY dashboard /source/dashboard/
RUN pip install --constraint /source/constraints.txt --target /opt/whywait /source/client

FROM python:3.13-slim
COPY --from=build /opt/whywait /opt/whywait
COPY concourse-resource/check concourse-resource/in concourse-resource/out /opt/resource/
# The light client keeps `dashboard` inside its own package.
ENV PYTHONPATH=/opt/whywait:/opt/whywait/whywait_client
