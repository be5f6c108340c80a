//! What the command line says when it has no cluster to work with.
#![cfg(test)]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

/// Standard output on success, and standard error otherwise. The command sees only this kubeconfig.
fn stowage(kubeconfig: &str, arguments: &[&str]) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_stowage"));
    let output = command.env_clear().env("KUBECONFIG", file.path()).args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn kubeconfig(server: &TcpListener) -> String {
    let config = json!({
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", server.local_addr().unwrap())}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "users": [{"name": "test", "user": {}}],
        "current-context": "test",
    });
    config.to_string()
}

fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

#[track_caller]
fn assert_one_sentence(outcome: Result<String, String>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.starts_with("stowage: ") && error.contains(words) && error.lines().count() == 1, "{error}");
}

#[test]
fn a_missing_cluster_is_one_sentence() {
    let closed = kubeconfig(&listen());
    for command in
        [&["pull", "app"][..], &["wait", "imagejob/a"], &["where", "app"], &["images"], &["clean"], &["doctor"]]
    {
        assert_one_sentence(stowage("", command), "no cluster is set up");
        assert_one_sentence(stowage(&closed, command), "cannot reach the cluster at http://127.0.0.1:");
    }
    assert_one_sentence(stowage(&closed, &["images", "--context", "typo"]), "typo");
    assert_one_sentence(stowage("clusters: [", &["images"]), "no cluster is set up");
}

#[test]
fn a_missing_crd_and_an_expired_login_are_one_sentence() {
    for (status, words) in
        [("404 Not Found", "no imagepulls.stowage.dev: install"), ("401 Unauthorized", "log in again")]
    {
        let server = listen();
        let config = kubeconfig(&server);
        std::thread::spawn(move || {
            let (mut client, _) = server.accept().unwrap();
            BufReader::new(&client).lines().map(Result::unwrap).find(String::is_empty);
            write!(client, "HTTP/1.1 {status}\r\ncontent-length: 4\r\n\r\nnope").unwrap();
        });
        assert_one_sentence(stowage(&config, &["wait", "imagepull/web"]), words);
    }
}

#[test]
fn a_mistyped_argument_is_named_before_any_cluster_is_asked() {
    for (command, words) in [
        (&["pull", "Acme/App"][..], "Acme/App"),
        (&["pull", "app", "--for", "web"], "KIND/NAME"),
        (&["pull", "app", "--node-selector", "gpu"], "KEY=VALUE"),
        (&["pull"], "<IMAGE>"),
    ] {
        assert!(stowage("", command).unwrap_err().contains(words), "{command:?}");
    }
    assert!(stowage("", &["completion", "bash"]).unwrap().contains("--node-selector"));
}
