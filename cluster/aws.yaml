# Ray cluster launcher: a head and three workers on AWS. From the root of a clone:
#   python -m build --wheel && ray get-auth-token --generate && ray up cluster/aws.yaml
# It sets up no shared file system, which saves need: mount one, such as EFS, at the same path on every node.
cluster_name: sharded
auth_mode: token  # `ray up` copies your token to every node
max_workers: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no device shares the driver's node
    node_config:
      InstanceType: m6i.xlarge
  worker:
    # Devices go only to nodes that are up, so the cluster has a fixed size.
    min_workers: 3
    max_workers: 3
    resources: {}
    node_config:
      InstanceType: m6i.4xlarge
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3}  # room to spill

file_mounts:
  /tmp/sharded-dist: dist

setup_commands:
  - pip install /tmp/sharded-dist/sharded-*.whl
  # pip keeps what it has if the version is the same, though the code may not be.
  - pip install --force-reinstall --no-deps /tmp/sharded-dist/sharded-*.whl

# These commands run inside the cluster's own containers.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
