# A worker's volume is a cache: it is rebuilt from Kafka if it is lost.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: freshrank-worker
spec:
  replicas: 2  # up to one for each partition
  serviceName: freshrank-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: worker}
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
          args: [run, --role, worker, --state, /var/lib/freshrank/state]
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
            requests: {cpu: "1", memory: 7Gi}  # the peak with a million users and items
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
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: freshrank-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: worker}
