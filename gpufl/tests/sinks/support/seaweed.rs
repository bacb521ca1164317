//! SeaweedFS, a real S3 server, with one user and the bucket `fleet`.

use std::path::Path;
use std::process::Command;

use super::{Process, expect, free_port, gpufl, python, tool, wait_until};

pub const SECRET: &str = "hunter2";

pub struct Seaweed {
    pub address: String,
    _server: Process,
    _data: tempfile::TempDir,
}

impl Seaweed {
    pub fn start() -> Self {
        let mut weed = tool("seaweedfs/bin/weed");
        let (data, port) = (tempfile::tempdir().unwrap(), free_port());
        let users = r#"{"identities": [{"name": "ann", "credentials": [{"accessKey": "ann", "secretKey": "hunter2"}], "actions": ["Admin", "Read", "Write", "List"]}]}"#;
        std::fs::write(data.path().join("users.json"), users).unwrap();
        let settings = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=16 \
            -volume.max=50 -volume.minFreeSpace=0 -filer -filer.localSocket=filer.sock -s3 -s3.config=users.json \
            -s3.localSocket=s3.sock -s3.port.iceberg=0";
        weed.args(settings.split(' '))
            .arg(format!("-s3.port={port}"))
            .arg(format!("-s3.port.grpc={}", free_port()));
        for service in ["master", "volume", "filer"] {
            weed.args(
                ["port", "port.grpc"].map(|flag| format!("-{service}.{flag}={}", free_port())),
            );
        }
        let server = Process::spawn(weed.env("HOME", data.path()).current_dir(&data));
        let address = format!("127.0.0.1:{port}");
        wait_until(|| std::net::TcpStream::connect(&address).is_ok());
        expect(true, &mut python(data.path(), &["make-bucket", &address]));
        Self {
            address,
            _server: server,
            _data: data,
        }
    }

    /// `gpufl` with this server's address and credentials in its environment.
    pub fn gpufl(&self, directory: &Path, arguments: &str) -> Command {
        let mut command = gpufl(directory, arguments);
        command
            .env("AWS_ENDPOINT_URL", format!("http://{}", self.address))
            // A test that removes the key must not reach a cloud's own address.
            .env(
                "AWS_METADATA_ENDPOINT",
                format!("http://127.0.0.1:{}", free_port()),
            )
            .env("AWS_ACCESS_KEY_ID", "ann")
            .env("AWS_SECRET_ACCESS_KEY", SECRET);
        command
    }
}
