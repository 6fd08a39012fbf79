# A sweep on KubeRay: `kubectl apply -f rayjob.yaml`. The pods share no volume.
# Replace the image, which must have Squall installed, and the bucket. The Secret `squall-s3` holds
# AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, for a server other than AWS, AWS_ENDPOINT_URL.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: squall-sweep
spec:
  entrypoint: >-
    squall sweep s3://my-bucket/configs/sweep.yaml
    --out s3://my-bucket/runs/sweep
    --address auto
    --set resources.gpus=1
    --set resources.autoscaling=true
  # Each retry creates a new cluster, and the sweep resumes from the bucket.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/squall:latest
              envFrom: &credentials
                - secretRef: {name: squall-s3}
              resources:
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 100Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                envFrom: *credentials
                resources:
                  limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: "1"}
