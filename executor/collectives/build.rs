fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["sidecar.proto", "link.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().bytes(".").compile_fds(files)?)
}
