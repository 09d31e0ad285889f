# From the repository's root: docker build -f deploy/Dockerfile -t freshrank .
FROM python:3.11-slim

RUN pip install --no-cache-dir uv==0.14.0
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1

# Empty for torch's default build, which brings several gigabytes of CUDA.
ARG TORCH_BACKEND=cpu
WORKDIR /usr/src/freshrank
COPY pyproject.toml constraints.txt ./
RUN uv pip install ${TORCH_BACKEND:+--torch-backend=$TORCH_BACKEND} -c constraints.txt -r pyproject.toml
COPY . .
RUN uv pip install --no-deps .

# Compiled for the CPU that builds the image. On another kind, each container compiles into its
# own /tmp. They never go on the state volume: whoever can write them can run code.
ENV NUMBA_CACHE_DIR=/opt/kernels
# One declared kind of feedback compiles what any others need.
RUN export FRESHRANK_FEEDBACK__LIKE__VALUE=false \
    && for model in ftrl wide-deep dfn; do freshrank compile --model $model || exit; done \
    && chmod -R a+rX /opt/kernels

RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/freshrank freshrank
USER 10001:10001
ENV XDG_CACHE_HOME=/tmp/cache PYTHONUNBUFFERED=1
# freshrank.toml is read from here.
WORKDIR /etc/freshrank
EXPOSE 8080
ENTRYPOINT ["freshrank"]
CMD ["--help"]
