# A whole config for a Prometheus that may list pods. If you have one already, add the job and the rules to it.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: samebit
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [samebit]
    relabel_configs:
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_label_app_kubernetes_io_component
          - __meta_kubernetes_pod_container_port_name
        regex: samebit;server;http
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
    # A tokenizer manager speaks for its replicas, and their autoscalers need to know each one's pod.
    metric_relabel_configs:
      - {source_labels: [replica], regex: '(.+):\d+(#\d+)?', target_label: replica_pod}
