# Build from the repository's root: docker build -f concourse-resource/Dockerfile -t whywait-resource .
FROM python:3.13-slim
COPY constraints.txt /opt/whywait/
RUN pip install --no-cache-dir -c /opt/whywait/constraints.txt click httpx msgspec
COPY dashboard/__init__.py dashboard/wording.py /opt/whywait/dashboard/
COPY dashboard/client /opt/whywait/dashboard/client/
COPY concourse-resource/check concourse-resource/in concourse-resource/out /opt/resource/
ENV PYTHONPATH=/opt/whywait
