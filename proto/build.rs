//! Compiles the `.proto` files, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    let files = [
        "otlp.proto",
        "parca.proto",
        "perfetto.proto",
        "pprof.proto",
        "pyroscope.proto",
        "rpc.proto",
    ];
    Ok(prost_build::compile_fds(protox::compile(
        files,
        ["protos"],
    )?)?)
}
