# A worker, which is also a ready client. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t farside:0.1.0 .
FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY client client
COPY protos protos
COPY server server
RUN python -m venv /opt/farside && /opt/farside/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/farside /opt/farside
ENV PATH=/opt/farside/bin:$PATH
USER 10001:10001
EXPOSE 2222 3222
ENTRYPOINT ["farside"]
# Beyond loopback a worker starts only with a token: set FARSIDE_TOKEN, or add --token-file.
CMD ["worker", "--listen", "0.0.0.0:2222", "--data-port", "3222"]
