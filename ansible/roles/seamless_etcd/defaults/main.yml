---
seamless_etcd_cluster_state: new
