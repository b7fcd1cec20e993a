# `prefect deploy --all`, run in this folder, registers the deployment `lmloom/python-reference`.
# A worker starts each run in a temporary folder, so the deployment records where the project is.
build:
  - prefect.deployments.steps.run_shell_script:
      id: project
      script: pwd
      stream_output: false

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ project.stdout }}"

deployments:
  - name: "python-reference"
    entrypoint: lmloom.flows.pipeline:pipeline
    parameters:
      project: "{{ project.stdout }}"
    work_pool:
      name: lmloom
