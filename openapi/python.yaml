# For openapi-python-client.
project_name_override: millrace-client
package_name_override: millrace_client
literal_enums: true
