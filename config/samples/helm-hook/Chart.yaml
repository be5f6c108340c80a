apiVersion: v2
name: helm-hook
description: A Deployment whose new image is on the nodes before an upgrade replaces any pod
version: 1.0.0
