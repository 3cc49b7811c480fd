# PyTorch's wheels bring their own CUDA libraries, so the host needs only its NVIDIA driver and
# container toolkit. docs/hosting.md says how to run this.
FROM python:3.12-slim

WORKDIR /app
# Dependencies first, so that a change to the code does not download them again.
COPY packages.txt .
RUN apt-get update \
    && xargs apt-get install --yes --no-install-recommends <packages.txt \
    && rm -rf /var/lib/apt/lists/*
COPY requirements.txt .
COPY scripts/install.py scripts/
# --build-arg TORCH=cpu leaves CUDA out. The app's user could not save bytecode, so pip does.
ARG TORCH=pypi
RUN PIP_NO_CACHE_DIR=1 python scripts/install.py --torch $TORCH --compile -r requirements.txt

COPY pyproject.toml README.md LICENSE ./
COPY assets assets
COPY vlm_demo vlm_demo
RUN pip install --no-cache-dir --no-deps . \
    && useradd --uid 1000 --create-home demo \
    && install -d -o demo /data /models

USER demo
ENV VLM_DEMO_HOST=0.0.0.0 VLM_DEMO_DATA_DIR=/data HF_HOME=/models
# On a GPU, torch may build some kernels with Triton, which needs a C compiler that is not here.
ENV TORCH_DISABLE_NATIVE_JIT=1
VOLUME ["/data", "/models"]
EXPOSE 7860
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('VLM_DEMO_PORT', 7860))); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["vlm-demo"]
CMD ["serve"]
