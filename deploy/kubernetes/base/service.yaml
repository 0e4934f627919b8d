apiVersion: v1
kind: Service
metadata:
  name: moose
spec:
  clusterIP: None  # a name for each lane; runs must not be balanced across them
  publishNotReadyAddresses: true  # a draining worker still serves the runs that it has
  ports:
    - {name: grpc, port: 50000}
    - {name: direct, port: 50002}
    - {name: metrics, port: 9090}
