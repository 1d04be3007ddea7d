# On the image that config/Dockerfile builds: docker build -t websites:0.1.0 .
FROM cachewatch:0.2.0
COPY cachewatch.toml websites.py /etc/cachewatch/
