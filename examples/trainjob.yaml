# Eight ranks on two pods, for Kubeflow Trainer 2: kubectl apply -f trainjob.yaml
# Each pod runs the script once, and fork(8) starts that pod's four ranks.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: omnidist-ppo
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: your-image # with omnidist, and this repository as its working directory
    command: [python, examples/ppo.py, --parallel, "8"]
    numNodes: 2
    numProcPerNode: 4
    resourcesPerNode:
      limits:
        cpu: "4"
        memory: 4Gi
