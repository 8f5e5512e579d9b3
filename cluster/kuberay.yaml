# A head and three workers on Kubernetes. Needs KubeRay 1.6 or later, the image of cluster/Dockerfile,
# and a ReadWriteMany volume claim named sharded-data, because every node must see the same files.
#   kubectl apply -f cluster/kuberay.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sharded
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token  # the operator makes a Secret, and gives it to every pod
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # no device shares the driver's pod
    template:
      spec:
        securityContext: &ray-user  # Ray's images run in group 100, and root may own the volume
          fsGroup: 100
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: ray-head
            image: sharded:latest
            imagePullPolicy: IfNotPresent
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: data, mountPath: /data}
        volumes:
          - name: data
            persistentVolumeClaim: {claimName: sharded-data}
  workerGroupSpecs:
    - groupName: devices
      replicas: 3
      minReplicas: 3
      maxReplicas: 3
      rayStartParams:
        object-store-memory: "536870912"  # shards live in the actors, not in this store
      template:
        spec:
          securityContext: *ray-user
          containers:
            - name: ray-worker
              image: sharded:latest
              imagePullPolicy: IfNotPresent
              resources:
                requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 100Gi}
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: spill, mountPath: /tmp}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: sharded-data}
            - name: spill
              emptyDir: {}
