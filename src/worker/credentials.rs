//! Pull secrets, matched to images by the kubelet's rules. No error here quotes a secret's content.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD, STANDARD_NO_PAD};
use serde_json::value::RawValue;

use super::messages::AuthConfig;
use crate::image::go_json::Members;
use crate::image::{Reference, glob};
use crate::protocol::{Fault, Reason};

/// Go does not mind stray bits in the last character.
const GO_BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

/// Credentials by `host[:port][/path]`, the most specific first.
#[derive(Debug, Default)]
pub struct Keyring(Vec<(String, AuthConfig)>);

/// What a pull's Secrets gave.
#[derive(Debug, Default)]
pub struct PullSecrets {
    pub keyring: Keyring,
    /// One for each Secret that is missing, or that could not be used in full.
    pub faults: Vec<Fault>,
}

/// A Secret's entries by registry, not yet decoded.
type Entries<'a> = BTreeMap<String, &'a RawValue>;

impl Keyring {
    /// Reads the Secrets that are mounted in `folder` by their position. One that cannot be used does not stop the rest.
    pub fn read(folder: &Path, secrets: &[String]) -> PullSecrets {
        let mut read = PullSecrets::default();
        for (position, secret) in secrets.iter().enumerate() {
            read.faults.extend(read.keyring.add_secret(&folder.join(position.to_string()), secret).err());
        }
        read.keyring.0.sort_by(|(a, _), (b, _)| b.cmp(a));
        read
    }

    fn add_secret(&mut self, folder: &Path, secret: &str) -> Result<(), Fault> {
        let read = |key: &str| {
            let bytes = std::fs::read(folder.join(key)).ok().filter(|bytes| !bytes.is_empty())?;
            Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
        };
        let (current, legacy) = (read(".dockerconfigjson"), read(".dockercfg"));
        let entries = match (&current, &legacy) {
            (Some(json), _) => entries_under_auths(json),
            (None, Some(json)) => Members::parse(json).map(|members| members.0.into_iter().collect()),
            (None, None) => {
                let message = format!("Secret {secret} is not in Stowage's namespace, or has no .dockerconfigjson key");
                return Err(Fault::new(Reason::SecretNotFound, message));
            }
        };
        let invalid = |cause: &str| Fault::new(Reason::SecretInvalid, format!("Secret {secret} {cause}"));
        let entries =
            entries.map_err(|error| invalid(&format!("is not a Docker configuration (line {})", error.line())))?;
        if entries.is_empty() {
            return Err(invalid(r#"names no registry: write it like {"auths": {"ghcr.io": {"auth": "..."}}}"#));
        }
        let mut outcome = Ok(());
        for (key, entry) in entries {
            match credential(entry) {
                Ok(auth) => self.0.push((location(&key), auth)),
                Err(cause) => outcome = Err(invalid(cause)),
            }
        }
        outcome
    }

    pub fn matching(&self, image: &Reference) -> impl Iterator<Item = &AuthConfig> {
        let name = image.name();
        self.0.iter().filter(move |(location, _)| covers(location, name.host, &name.path)).map(|(_, auth)| auth)
    }

    /// A registry can echo what it was sent.
    pub fn scrub(&self, message: &str) -> String {
        let secrets = self.0.iter().flat_map(|(_, auth)| {
            let header = STANDARD_NO_PAD.encode(format!("{}:{}", auth.username, auth.password));
            [header, auth.password.clone(), auth.identity_token.clone(), auth.registry_token.clone()]
        });
        secrets
            .filter(|secret| secret.len() > 3)
            .fold(message.to_owned(), |message, secret| message.replace(&secret, "[hidden]"))
    }
}

/// As in Go, a repeated `auths` adds to the earlier ones, and a repeated registry replaces its earlier entry.
fn entries_under_auths(json: &str) -> serde_json::Result<Entries<'_>> {
    let mut entries = Entries::new();
    for auths in Members::parse(json)?.named("auths") {
        entries.extend(Members::parse(auths.get())?.0);
    }
    Ok(entries)
}

fn credential(entry: &RawValue) -> Result<AuthConfig, &'static str> {
    let entry = Members::parse(entry.get()).map_err(|_| "has a registry whose entry is not an object")?;
    let field = |name| entry.string(name).map_err(|_| "has a username, password or auth that is not a string");
    let (username, password) = match field("auth")?.trim() {
        "" => (field("username")?, field("password")?),
        auth => split_auth(auth).ok_or("has an auth field that is not base64 of user:password")?,
    };
    // The kubelet does not read tokens, so it accepts any value for them.
    let token = |name| entry.string(name).unwrap_or_default();
    Ok(AuthConfig {
        username,
        password,
        identity_token: token("identitytoken"),
        registry_token: token("registrytoken"),
    })
}

fn split_auth(auth: &str) -> Option<(String, String)> {
    let compact: String = auth.chars().filter(|c| !c.is_whitespace() && *c != '=').collect();
    let bytes = GO_BASE64.decode(compact).ok()?;
    String::from_utf8_lossy(&bytes).split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}

/// A key is a URL, of which only the host and the path count, without the API version that Docker writes into it.
fn location(key: &str) -> String {
    let key = key.split(['?', '#']).next().unwrap_or_default();
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (authority, path) = key.split_once('/').unwrap_or((key, ""));
    let host = authority.rsplit_once('@').map_or(authority, |(_user, host)| host);
    let path = path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path);
    let host = if host == "index.docker.io" { "docker.io" } else { host };
    format!("{host}/{path}")
}

/// A `*` stands for part of one label of the host; the port must be the same, and the path a prefix.
fn covers(location: &str, host: &str, path: &str) -> bool {
    let Some((pattern, prefix)) = location.split_once('/') else { return false };
    let ((pattern, wanted_port), (host, port)) = (split_port(pattern), split_port(host));
    wanted_port == port
        && path.starts_with(prefix)
        && pattern.split('.').count() == host.split('.').count()
        && pattern.split('.').zip(host.split('.')).all(|(pattern, label)| glob(pattern, label))
}

fn split_port(host: &str) -> (&str, &str) {
    host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((host, ""))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// Each Secret is one key with its content, and is named `mine-POSITION`.
    fn read(secrets: &[(&str, &[u8])]) -> PullSecrets {
        let folder = tempfile::tempdir().unwrap();
        for (position, (key, content)) in secrets.iter().enumerate() {
            let mount = folder.path().join(position.to_string());
            std::fs::create_dir(&mount).unwrap();
            std::fs::write(mount.join(key), content).unwrap();
        }
        Keyring::read(folder.path(), &Vec::from_iter((0..secrets.len()).map(|position| format!("mine-{position}"))))
    }

    fn load(key: &str, content: &str) -> Result<Keyring, Fault> {
        let PullSecrets { keyring, mut faults } = read(&[(key, content.as_bytes())]);
        faults.pop().map_or(Ok(keyring), Err)
    }

    fn users(keyring: &Keyring, image: &str) -> Vec<String> {
        keyring.matching(&image.parse().unwrap()).map(|auth| auth.username.clone()).collect()
    }

    #[test]
    fn sends_a_credential_only_where_it_belongs() {
        for (key, image, expected) in [
            ("https://index.docker.io/v1/", "acme/app", true),
            ("docker.io", "nginx", true),
            ("https://index.docker.io/v1/", "ghcr.io/acme/app", false),
            ("*.example.com", "eu.example.com/app", true),
            ("*.example.com", "a.eu.example.com/app", false),
            ("example.com", "example.com.evil.io/app", false),
            ("example.com", "example.com:5000/app", false),
            ("http://example.com:5000/v2/", "example.com:5000/app", true),
            ("https://me@example.com/v1/?a=b#c", "example.com/app", true),
            ("example.com@evil.io", "example.com/app", false),
            ("https://example.com/v2/team", "example.com/team/app", true),
            ("docker.io", "DOCKER.IO/app", false),
            ("example.com/team", "example.com/team/app", true),
            ("example.com/team", "example.com/other/app", false),
        ] {
            let keyring = load(".dockerconfigjson", &json!({"auths": {key: {"username": "u"}}}).to_string()).unwrap();
            assert_eq!(users(&keyring, image).len(), usize::from(expected), "{key} {image}");
        }
    }

    #[test]
    fn tries_the_most_specific_first_and_hides_passwords() {
        let entries = json!({"a.io": {"auth": "d2lkZTpzM2NyZXQ6MQ=="}, "a.io/team": {"username": "narrow"}});
        let keyring = load(".dockercfg", &format!("\u{feff}{entries}")).unwrap();
        assert_eq!(users(&keyring, "a.io/team/app"), ["narrow", "wide"]);
        assert_eq!(keyring.scrub("got s3cret:1 as d2lkZTpzM2NyZXQ6MQ"), "got [hidden] as [hidden]");
    }

    #[test]
    fn reads_json_as_the_kubelet_does() {
        let secrets: [&[u8]; _] = [
            br#"{"Auths": {"a.io": {"Username": "u", "PASSWORD": "pw"}}}"#,
            br#"{"auths": {"a.io": {"username": "u", "password": "pw", "auth": null, "email": null}, "b.io": null}}"#,
            br#"{"auths": {"a.io": {"username": "old", "Username": "u", "password": "pw", "password": null}}}"#,
            br#"{"auths": {"a.io": {"username": "old"}, "a.io": {"auth": "dTpwdw=="}}, "auths": {"b.io": {}}}"#,
            br#"{"auths": {"a.io": {"username": "ignored", "auth": "dTpw\r\ndw"}}}"#,
            br#"{"auths": {"a.io": {"auth": "dTpwdx=="}}}"#,
            br#"{"auths": {"a.io": {"auth": "dTpwdw==", "identitytoken": 1, "email": "\ud800"}}, "other": [1e999]}"#,
            b"{\"auths\": {\"a.io\": {\"auth\": \"dTpwdw==\", \"email\": \"j\xf6rg@a.io\"}}}",
        ];
        for secret in secrets {
            let PullSecrets { keyring, faults } = read(&[(".dockerconfigjson", secret)]);
            let image = "a.io/app".parse().unwrap();
            let logins: Vec<_> = keyring.matching(&image).map(|auth| (&*auth.username, &*auth.password)).collect();
            assert_eq!((logins, faults), (vec![("u", "pw")], vec![]), "{}", secret.escape_ascii());
        }
    }

    #[test]
    fn goes_on_past_what_cannot_be_used() {
        let PullSecrets { keyring, faults } = read(&[
            ("token", b"x"),
            (".dockerconfigjson", b"{"),
            (".dockerconfigjson", br#"{"a.io": {"username": "not under auths"}}"#),
            (".dockerconfigjson", br#"{"auths": {"0.io": {"auth": "!"}, "a.io": {"username": "first"}}}"#),
            (".dockercfg", br#"{"a.io": {"username": "second"}}"#),
        ]);
        assert_eq!(users(&keyring, "a.io/app"), ["first", "second"]);
        let reasons: Vec<_> = faults.iter().map(|fault| fault.reason).collect();
        assert_eq!(
            reasons,
            [Reason::SecretNotFound, Reason::SecretInvalid, Reason::SecretInvalid, Reason::SecretInvalid]
        );
        assert!(faults.iter().enumerate().all(|(at, fault)| fault.message.contains(&format!("mine-{at} "))));
    }

    #[test]
    fn names_a_secret_that_is_missing() {
        let fault = load("token", "x").unwrap_err();
        assert!(fault.reason == Reason::SecretNotFound && fault.message.contains("mine"), "{fault}");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_broken_secret_is_never_quoted(shape in r#"(\{"auths":)?(\{"a.io":)?(\{"auth":)?"hunter2[!-~]{0,6}"\}{0,3}"#) {
            if let Err(fault) = load(".dockerconfigjson", &shape) {
                prop_assert_eq!(fault.reason, Reason::SecretInvalid);
                prop_assert!(!fault.message.contains("hunter2"));
            }
        }
    }
}
