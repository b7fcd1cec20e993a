# `prefect deploy --all`, run in this folder, registers the deployments `lmloom/NAME` and `lmloom/NAME-retrain`.
# The name and the schedule come from params.yaml.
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
  - name: "{{ project.name }}-retrain"
    entrypoint: lmloom.flows.pipeline:pipeline
    parameters:
      project: "{{ project.path }}"
      retrain: true
    schedules:
      - cron: "{{ project.cron }}"
        timezone: "{{ project.timezone }}"
        active: "{{ project.active }}"
    work_pool:
      name: lmloom
