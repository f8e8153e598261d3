# Shoal on the CPU. From the repository's root: docker build -f contrib/Dockerfile -t shoal .
# docs/serving.md says how to run it.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/shoal && /opt/shoal/bin/pip install --no-cache-dir -c constraints.txt .

FROM ${BASE}
COPY --from=build /opt/shoal /opt/shoal
RUN useradd --uid 10001 --home-dir /data --no-create-home shoal && install -d -o shoal -g shoal -m 700 /data
# A variable beats shoal.toml, so the health check always knows the port.
ENV PATH=/opt/shoal/bin:$PATH SHOAL_HOME=/data HF_HOME=/data/huggingface SHOAL_HOST=0.0.0.0 SHOAL_PORT=8080
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
# The first start may download a model.
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SHOAL_PORT']), timeout=10); \
c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["shoal"]
CMD ["serve"]
