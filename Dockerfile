FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/whywait && /opt/whywait/bin/pip install --constraint /source/constraints.txt /source

FROM python:3.11-slim
COPY --from=build /opt/whywait /opt/whywait
RUN useradd --system --uid 10001 whywait && install --directory --owner whywait --mode 700 /data
USER whywait
ENV PATH=/opt/whywait/bin:$PATH WHYWAIT_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["whywait"]
CMD ["up", "--host", "0.0.0.0"]
