# Four nodes of eight GPUs, which train while at least three are there. This has never run on a
# cluster. Build the Dockerfile, push the image, and make the volume claim `ftgpt`. That must be
# ReadWriteMany, on a POSIX file system such as NFS or Lustre: a mounted bucket is refused.
#
# The pods find one another through the volume, so they need no Service.
apiVersion: batch/v1
kind: Job
metadata:
  name: ftgpt
spec:
  completionMode: Indexed
  completions: 4 # these two and launch.nnodes go together
  parallelism: 4
  backoffLimitPerIndex: 6
  maxFailedIndexes: 1 # with two, the rest are too few
  podReplacementPolicy: Failed # wait for the old pod, which has the GPUs while it saves
  podFailurePolicy:
    rules:
      - action: Ignore # preempted or evicted
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      - action: Ignore # stopped with a checkpoint
        onExitCodes: { containerName: train, operator: In, values: [75] }
      - action: FailJob # gave up, or bad input: another try would end the same way
        onExitCodes: { containerName: train, operator: In, values: [1, 2] }
      - action: FailIndex # the script below has given up on this pod
        onExitCodes: { containerName: train, operator: In, values: [3] }
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # above launch.grace
      containers:
        - name: train
          image: ftgpt:0.1.0
          # Status 75 never counts as a failure. So this script notes the last saved step at each
          # launch, and gives up after three in a row that have saved no new one.
          command:
            - tini
            - --
            - bash
            - -c
            - |
              step=$(grep -as '"event": "checkpoint".*"tier": "disk"' "$RUN_DIR/events.jsonl" |
                  tail -n 1 | grep -o '"step": [0-9]*')
              saved=.ftgpt-job-$JOB_UID-$JOB_COMPLETION_INDEX
              echo "${step:-none}" >>"$saved"
              if [ "$(uniq -c "$saved" | awk 'END { print $1 }')" -gt 3 ]; then
                  echo "error: 3 launches in a row have saved no new step" >&2
                  exit 3
              fi
              exec ftgpt train "run.dir=$RUN_DIR" "$@"
            - launch
          args:
            - experiment=gpt2
            - train.device=cuda # fail, and do not train on the CPU, if torch cannot use the GPUs
            - data.cache_dir=/work/cache
            - launch.nnodes=3:4
            - launch.addr=$(POD_IP)
            - launch.node=$(NODE_NAME)
            - launch.last_call=60 # pods start further apart than the default allows
            - launch.grace=100
          env:
            - { name: RUN_DIR, value: /work/runs/gpt2 }
            - name: JOB_UID
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']" }
            - { name: HF_HOME, value: /work/huggingface }
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          resources:
            limits: { nvidia.com/gpu: 8, memory: 256Gi }
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: work
          persistentVolumeClaim: { claimName: ftgpt }
        # The default 64 MB holds no snapshot. They count against the memory limit.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 64Gi }
