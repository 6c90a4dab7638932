# Eight ranks on two pods, for Kubeflow's training operator 1.x: kubectl apply -f pytorchjob.yaml
# Each pod runs the script once, and fork(8) starts that pod's four ranks.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: omnidist-ppo
spec:
  nprocPerNode: "4"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: your-image # with omnidist, and this repository as its working directory
              command: [python, examples/ppo.py, --parallel, "8"]
              resources:
                limits:
                  cpu: "4"
                  memory: 4Gi
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
