# From the root of the repository: docker build -f config/Dockerfile -t cachewatch:0.2.0 .

FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY cachewatch cachewatch
RUN python -m venv /opt/cachewatch && /opt/cachewatch/bin/pip install --no-cache-dir .

FROM python:3.13-slim
COPY --from=build /opt/cachewatch /opt/cachewatch
RUN useradd --uid 10001 --no-create-home cachewatch && install -d -m 700 -o cachewatch /var/lib/cachewatch
ENV PATH=/opt/cachewatch/bin:$PATH
USER 10001
EXPOSE 9470
ENTRYPOINT ["cachewatch"]
CMD ["serve", "/etc/cachewatch/cachewatch.toml", "--state-dir", "/var/lib/cachewatch"]
