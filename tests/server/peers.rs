//! A real model beside ONNX Runtime, and a real client.

use std::process::Command;

use crate::harness::programs::{echo, times};
use crate::harness::{Server, eventually, provided};

#[track_caller]
fn assert_script_passes(python: &str, script: &str, arguments: &[&str]) {
    let script = format!("{}/tests/python/{script}", env!("CARGO_MANIFEST_DIR"));
    let output = Command::new(python).arg(script).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn minilm_gives_onnx_runtime_s_answers_before_and_after_a_restart() {
    let Some((python, minilm)) = provided("TEST_PYTHON").zip(provided("TEST_MINILM")) else { return };
    let mut server = Server::start(&[]);
    server.upload("minilm", std::fs::read(&minilm).unwrap());
    assert_script_passes(&python, "compare_minilm.py", &[&server.address, &minilm]);
    server.restart();
    assert_script_passes(&python, "compare_minilm.py", &[&server.address, &minilm]);
    assert_eq!(server.plan_counts(), [0.0, 1.0]);
}

#[test]
#[cfg(target_os = "linux")]
fn minilm_is_held_once_after_its_upload() {
    let Some(minilm) = provided("TEST_MINILM") else { return };
    let (server, program) = (Server::start(&[]), std::fs::read(minilm).unwrap());
    let resident_bytes = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    let idle = resident_bytes();
    server.upload("minilm", &program);
    eventually("the upload's memory is returned", || resident_bytes() < idle + program.len() + (40 << 20));
}

#[test]
fn tritons_http_client_works() {
    let Some(python) = provided("TEST_PYTHON") else { return };
    let server = Server::start(&[]);
    server.upload("double", times(2));
    server.upload("echo", echo("BYTES"));
    assert_script_passes(&python, "drive_tritonclient.py", &[&server.address]);
}

#[test]
fn classical_models_give_onnx_runtime_s_answers() {
    let Some(python) = provided("TEST_PYTHON") else { return };
    assert_script_passes(&python, "compare_classical.py", &[&Server::start(&[]).address]);
}

#[test]
fn text_pipelines_give_onnx_runtime_s_answers() {
    let Some(python) = provided("TEST_PYTHON") else { return };
    assert_script_passes(&python, "compare_vectorizers.py", &[&Server::start(&[]).address]);
}

#[test]
fn fused_operators_give_onnx_runtime_s_answers() {
    let Some(python) = provided("TEST_PYTHON") else { return };
    assert_script_passes(&python, "compare_fused.py", &[&Server::start(&[]).address]);
}

#[test]
fn optimised_and_quantised_minilm_gives_onnx_runtime_s_answers() {
    let Some((python, minilm)) = provided("TEST_PYTHON").zip(provided("TEST_MINILM")) else { return };
    assert_script_passes(&python, "compare_optimised.py", &[&Server::start(&[]).address, &minilm]);
}
