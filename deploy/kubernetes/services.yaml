# For callers: any ready worker.
apiVersion: v1
kind: Service
metadata:
  name: freshrank
spec:
  selector: {app.kubernetes.io/name: freshrank, app.kubernetes.io/component: worker}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
# For Prometheus: a DNS record for every pod, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: freshrank-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: freshrank}
  ports:
    - {name: http, port: 8080, targetPort: http}
