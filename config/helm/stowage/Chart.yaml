apiVersion: v2
name: stowage
description: Pulls container images onto nodes before they are needed, and removes them safely afterwards
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
keywords: [images, pre-pull, cleanup, kueue, eraser]
