//! The API server, over one connection pool: a `kubectl` for each poll would starve the cluster of CPU.

use std::sync::LazyLock;

use super::{Json, Value, json, until};

static CLIENT: LazyLock<(tokio::runtime::Handle, kube::Client)> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    super::env("CLUSTER_DRIVER");
    let pair = (runtime.handle().clone(), runtime.block_on(kube::Client::try_default()).unwrap());
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    pair
});

pub fn connection() -> (tokio::runtime::Handle, kube::Client) {
    CLIENT.clone()
}

/// The reply as JSON, or as a string if it is not. An error is the HTTP code and the message.
pub fn request(method: &str, path: &str, content_type: &str, body: &Value) -> Result<Value, (u16, String)> {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let request =
        http::Request::builder().method(method).uri(path).header("content-type", content_type).body(body).unwrap();
    match CLIENT.0.block_on(CLIENT.1.request_text(request)) {
        Ok(text) => Ok(serde_json::from_str(&text).unwrap_or(Value::String(text))),
        Err(kube::Error::Api(status)) => Err((status.code, status.message)),
        Err(error) => Err((0, error.to_string())),
    }
}

/// The path of a kind's collection. An empty namespace is the whole cluster.
pub fn collection(api_version: &str, kind: &str, namespace: &str) -> String {
    let kind = kind.to_lowercase();
    let plural = kind
        .strip_suffix('y')
        .map_or(format!("{kind}{}s", if kind.ends_with('s') { "e" } else { "" }), |stem| format!("{stem}ies"));
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    format!("/{}/{api_version}{scope}/{plural}", if api_version == "v1" { "api" } else { "apis" })
}

/// `query` is such as `labelSelector=a=b`, or empty.
#[track_caller]
pub fn list(api_version: &str, kind: &str, namespace: &str, query: &str) -> Vec<Value> {
    let path = format!("{}?{query}", collection(api_version, kind, namespace));
    until(&path, || request("GET", &path, "", &Value::Null).map_err(|error| error.1))["items"].items().to_vec()
}

/// Stowage's pods, in any namespace, that have this owner.
pub fn pods_of(uid: &str) -> Vec<Value> {
    let pods = list("v1", "Pod", "", "labelSelector=app.kubernetes.io/managed-by=stowage").into_iter();
    pods.filter(|pod| pod["metadata"]["ownerReferences"].items().iter().any(|owner| owner["uid"] == uid)).collect()
}

pub fn log_of(pod: &Value, container: &str) -> String {
    let pods = collection("v1", "Pod", pod["metadata"]["namespace"].text());
    let log = request(
        "GET",
        &format!("{pods}/{}/log?container={container}", pod["metadata"]["name"].text()),
        "",
        &Value::Null,
    );
    log.map_or(String::new(), |log| log.text().to_owned())
}

/// One object. If [`create`] made it, it is deleted when this is dropped.
pub struct Object {
    pub name: String,
    pub path: String,
    /// Set by [`create`] alone.
    pub uid: String,
}

/// An empty namespace is the whole cluster.
pub fn manifest_of(api_version: &str, kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": namespace});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn try_create(manifest: &Value) -> Result<Object, String> {
    let (api_version, kind, metadata) = (manifest["apiVersion"].text(), manifest["kind"].text(), &manifest["metadata"]);
    let path = format!("{}?fieldValidation=Strict", collection(api_version, kind, metadata["namespace"].text()));
    let created = request("POST", &path, "application/json", manifest).map_err(|error| error.1)?;
    let mut object = Object::named(api_version, kind, metadata["namespace"].text(), created["metadata"]["name"].text());
    object.uid = created["metadata"]["uid"].text().to_owned();
    Ok(object)
}

#[track_caller]
pub fn create(manifest: Value) -> Object {
    try_create(&manifest).unwrap_or_else(|error| panic!("cannot create {manifest}: {error}"))
}

impl Object {
    /// An object that something else made, and that stays.
    pub fn named(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        Self {
            name: name.to_owned(),
            path: format!("{}/{name}", collection(api_version, kind, namespace)),
            uid: String::new(),
        }
    }

    /// Null if it does not exist.
    #[track_caller]
    pub fn get(&self) -> Value {
        until(&self.path, || match request("GET", &self.path, "", &Value::Null) {
            Err((404, _)) => Ok(Value::Null),
            reply => reply.map_err(|error| error.1),
        })
    }

    #[track_caller]
    pub fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        until(&format!("{what} ({})", self.path), || {
            let object = self.get();
            if holds(&object) { Ok(object) } else { Err(format!("{:#}", object.get("status").unwrap_or(&object))) }
        })
    }

    #[track_caller]
    pub fn until_gone(&self) {
        self.until("it to be deleted", Value::is_null);
    }

    /// A merge patch. `subresource` is `/status`, or empty.
    pub fn try_patch(&self, subresource: &str, patch: &Value) -> Result<Value, (u16, String)> {
        request(
            "PATCH",
            &format!("{}{subresource}?fieldManager=test", self.path),
            "application/merge-patch+json",
            patch,
        )
    }

    #[track_caller]
    pub fn patch(&self, patch: Value) -> Value {
        self.try_patch("", &patch).unwrap()
    }

    /// `propagation` is `Background` or `Foreground`.
    pub fn delete(&self, propagation: &str) {
        let preconditions = (!self.uid.is_empty()).then(|| json!({"uid": self.uid}));
        let _ = request(
            "DELETE",
            &self.path,
            "application/json",
            &json!({"propagationPolicy": propagation, "preconditions": preconditions}),
        );
    }

    /// Each Event about it, as `Type Reason: message`.
    pub fn events(&self) -> Vec<String> {
        let uid = if self.uid.is_empty() { self.get()["metadata"]["uid"].text().to_owned() } else { self.uid.clone() };
        let namespace = self
            .path
            .split_once("/namespaces/")
            .and_then(|(_, rest)| rest.split_once('/'))
            .map_or("default", |rest| rest.0);
        let events = list("v1", "Event", namespace, &format!("fieldSelector=involvedObject.uid={uid}"));
        events
            .iter()
            .map(|event| format!("{} {}: {}", event["type"].text(), event["reason"].text(), event["message"].text()))
            .collect()
    }

    /// Waits for an Event that has all these words.
    #[track_caller]
    pub fn until_event(&self, words: &[&str]) {
        until(&format!("an Event with {words:?}"), || {
            let events = self.events();
            if events.iter().any(|event| words.iter().all(|word| event.contains(word))) {
                Ok(())
            } else {
                Err(events.join("\n"))
            }
        });
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if !self.uid.is_empty() {
            self.delete("Background");
        }
    }
}
