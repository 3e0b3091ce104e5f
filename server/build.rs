fn main() {
    println!("cargo::rerun-if-changed=server/build.rs");
}
