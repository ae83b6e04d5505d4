FROM python:3.12-slim
WORKDIR /opt/cobotstream
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --create-home cell \
    && install -d -o cell /data
USER cell
ENV COBOTSTREAM_HOME=/data
ENTRYPOINT ["cobotstream"]
