# The volume holds the only copy of the checkpoints, unless `checkpoints` is set.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: freshrank-trainer
spec:
  # Up to `trainers` share the work, and the rest stand by. Several need a shared `checkpoints`.
  replicas: 1
  serviceName: freshrank-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: trainer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: trainer}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: freshrank
          image: freshrank
          args: [run, --role, trainer, --state, /var/lib/freshrank/state]
          env:
            - name: FRESHRANK_TRAINER_HOST  # used only with `trainers` above 1
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          envFrom:
            - secretRef: {name: freshrank}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 6Gi}  # the peak with a million users and items
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/freshrank}
            - {name: settings, mountPath: /etc/freshrank, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: freshrank}
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
# Trainers talk on ports of their own choosing, with no authentication. Others may reach only HTTP.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: freshrank-trainer
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: trainer}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: trainer}
    - ports:
        - port: http
