# `prefect deploy --all`, run in this folder, registers the deployment `lmloom/<name in params.yaml>`.
build:
  - lmloom.flows.deploy.describe_project:
      id: project

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ project.path }}"

deployments:
  - name: "{{ project.name }}"
    entrypoint: lmloom.flows.pipeline:pipeline
    parameters:
      project: "{{ project.path }}"
    work_pool:
      name: lmloom
