//! What the command line says when it has no cluster to work with, and how it finds and reaches one.
#![cfg(test)]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::{Value, json};

/// Standard output on success, and standard error otherwise. The command sees only this kubeconfig.
fn stowage(kubeconfig: &str, arguments: &[&str]) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig).unwrap();
    stowage_with(&[("KUBECONFIG", file.path().to_str().unwrap())], arguments)
}

/// The command sees only these variables, and has an empty home unless they name one.
fn stowage_with(variables: &[(&str, &str)], arguments: &[&str]) -> Result<String, String> {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_stowage"));
    command.env_clear().env("HOME", home.path()).envs(variables.iter().copied());
    let output = command.args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn kubeconfig(server: &TcpListener) -> String {
    kubeconfig_of(json!({"server": url(server)}), json!({}))
}

fn kubeconfig_of(cluster: Value, user: Value) -> String {
    let config = json!({
        "clusters": [{"name": "test", "cluster": cluster}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "users": [{"name": "test", "user": user}],
        "current-context": "test",
    });
    config.to_string()
}

fn url(server: &TcpListener) -> String {
    format!("http://{}", server.local_addr().unwrap())
}

/// Answers a request with a completed job, which [`WAIT`] prints.
fn answer(mut client: TcpStream) {
    BufReader::new(&client).lines().map(Result::unwrap).find(String::is_empty);
    let job = json!({"metadata": {"name": "a"}, "status": {"phase": "Completed"}}).to_string();
    write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{job}", job.len()).unwrap();
}

const WAIT: &[&str] = &["wait", "imagejob/a"];

/// Starts a server that answers every request so, and returns its URL.
fn serve() -> String {
    let server = listen();
    let url = url(&server);
    std::thread::spawn(move || server.incoming().map(Result::unwrap).for_each(answer));
    url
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
        (&["pull", "app", "--for", "deploy/Web"], "lower-case"),
        (&["pull", "app", "--name", "a/b"], "lower-case"),
        (&["pull", "app", "--name", ""], "lower-case"),
        (&["pull", "app", "-n", "a/b"], "a namespace has"),
        (&["pull", "app", "--service-account", "a_b"], "lower-case"),
        (&["pull", "app", "--image-pull-secret", "secret/a"], "lower-case"),
        (&["pull", "app", "--tolerate", "gpu:Never"], "NoSchedule"),
        (&["pull", "app", "--node-limit", "0"], "1..=100000"),
        (&["pull", "app", "--success-percent", "101"], "..=100"),
        (&["pull", "app", "--ttl", "999999h"], "0 for ever"),
        (&["pull", "app", "--wait", "false"], "write --wait=false"),
        (&["pull", "app", "--wait=later"], "true or false"),
        (&["clean", "--keep-referenced", "false"], "write --keep-referenced=false"),
        (&["clean", "-y", "no"], "write -y=no"),
        (&["clean", "--dry-run", "client"], "write --dry-run=client"),
        (&["clean", "-l", ""], "it is empty"),
        (&["images", "pod/a"], "lower-case"),
        (&["pull"], "<IMAGE>"),
    ] {
        assert!(stowage("", command).unwrap_err().contains(words), "{command:?}");
    }
    assert!(stowage("", &["completion", "bash"]).unwrap().contains("--node-selector"));
}

#[test]
fn a_selector_that_an_image_pull_cannot_hold_is_refused_before_any_request() {
    let closed = kubeconfig(&listen());
    for (selector, words) in [("gpu", "KEY=VALUE"), ("pool!=a", "KEY=VALUE"), ("pool=a,pool=b", "no node can have")] {
        assert_one_sentence(stowage(&closed, &["pull", "app", "--node-selector", selector]), words);
    }
}

#[test]
fn kubeconfigs_are_found_as_kubectl_finds_them() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path().to_str().unwrap();
    std::fs::create_dir(format!("{home}/.kube")).unwrap();
    let [good, blank, broken, missing] =
        [".kube/config", "blank", "broken", "missing"].map(|it| format!("{home}/{it}"));
    std::fs::write(&good, kubeconfig_of(json!({"server": serve()}), json!({}))).unwrap();
    std::fs::write(&blank, r#"current-context: """#).unwrap();
    std::fs::write(&broken, "users: [{token: open-sesame").unwrap();
    let wait =
        |list: &str, flags: &[&str]| stowage_with(&[("HOME", home), ("KUBECONFIG", list)], &[WAIT, flags].concat());

    for list in [format!("{good}:{missing}"), format!(":{missing}::{good}:"), format!("{blank}:{good}"), String::new()]
    {
        assert_eq!(wait(&list, &[]), Ok("imagejob/a: \n".to_owned()), "{list}");
    }
    assert_one_sentence(wait(&missing, &[]), &missing);
    assert_one_sentence(wait(&good, &["--kubeconfig", &missing]), &missing);
    let error = wait(&format!("{good}:{broken}"), &[]).unwrap_err();
    assert!(error.contains(&broken) && !error.contains("open-sesame"), "{error}");
}

#[test]
fn a_socks_proxy_is_used_whatever_no_proxy_says() {
    let proxy = listen();
    // The server accepts nothing, so only the proxy can have answered.
    let server = listen();
    let cluster = json!({"server": url(&server), "proxy-url": url(&proxy).replace("http", "socks5")});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig_of(cluster, json!({}))).unwrap();
    let asked_port = std::thread::spawn(move || {
        let (mut client, _) = proxy.accept().unwrap();
        client.read_exact(&mut [0; 3]).unwrap();
        client.write_all(&[5, 0]).unwrap();
        let mut request = [0; 10];
        client.read_exact(&mut request).unwrap();
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
        answer(client);
        u16::from_be_bytes([request[8], request[9]])
    });
    let wait = || stowage_with(&[("KUBECONFIG", file.path().to_str().unwrap()), ("NO_PROXY", "*")], WAIT);
    wait().unwrap();
    assert_eq!(asked_port.join().unwrap(), server.local_addr().unwrap().port());
    assert_one_sentence(wait(), "through the proxy 127.0.0.1");
}

#[test]
fn a_credential_plugin_that_fails_is_named_with_its_hint_or_its_own_error() {
    let server = serve();
    let wait = |mut plugin: Value| {
        plugin["apiVersion"] = json!("client.authentication.k8s.io/v1");
        stowage(&kubeconfig_of(json!({"server": server}), json!({"exec": plugin})), WAIT)
    };
    let script = |script: &str| json!({"command": "/bin/sh", "args": ["-c", script], "interactiveMode": "Never"});

    let missing = json!({"command": "absent-plugin", "installHint": "Install it\nwith brew"});
    assert_one_sentence(wait(missing), "plugin absent-plugin is not installed: Install it with brew");
    let mut failing = script("echo your login has expired >&2; exit 3");
    assert_one_sentence(wait(failing.clone()), "plugin /bin/sh failed (exit status: 3): your login has expired");
    failing["interactiveMode"] = json!("IfAvailable");
    let expected =
        "your login has expired\nstowage: the kubeconfig's credential plugin /bin/sh failed (exit status: 3)\n";
    assert_eq!(wait(failing).unwrap_err(), expected);
    assert_one_sentence(wait(script("echo nonsense")), "plugin /bin/sh printed no valid ExecCredential");

    // Its token has expired at once, so it runs again for the request.
    let folder = tempfile::tempdir().unwrap();
    let marker = folder.path().join("has-run");
    let credential = json!({"status": {"token": "a", "expirationTimestamp": "2000-01-01T00:00:00Z"}});
    let once = format!("test -e {0} && exit 4; : >{0}; echo '{credential}'", marker.display());
    assert_one_sentence(wait(script(&once)), "plugin /bin/sh failed (exit status: 4)");
}
