//! What a node can tell of where an image came from.

use super::cri::Runtime;
use crate::image::{Name, Reference, StoredImage};
use crate::protocol::Fault;

/// Whether the image was imported, or built on the node, so that no registry is known to have it.
pub async fn is_local(runtime: &Runtime, image: &StoredImage) -> Result<bool, Fault> {
    let was_pulled = match &runtime.containerd {
        Some(containerd) => containerd.was_pulled(&image.id).await.map_err(|status| runtime.unreachable(&status))?,
        None => None,
    };
    Ok(was_pulled.map_or_else(|| looks_local(image), |was_pulled| !was_pulled))
}

/// A pull leaves a digest. CRI-O gives every image one, but Podman and Buildah put what they build under `localhost`.
fn looks_local(image: &StoredImage) -> bool {
    image.digests.is_empty() || image.names().all(|name| Name::split(name).host == "localhost")
}

/// The digest that `name` stands for on the node, where `image` has that name.
pub async fn digest_of(runtime: &Runtime, name: &Reference, image: &StoredImage) -> Option<String> {
    if let Some(containerd) = &runtime.containerd {
        // A tag that is written beside a digest has no record.
        let record = name.name().digest.map_or(name.to_string(), |digest| name.at_digest(digest));
        return containerd.target_of(&record).await.ok()?;
    }
    // CRI does not say which of several digests belongs to which tag.
    let repository = name.name().repository();
    let names = image.digests.iter().map(|listed| Name::split(listed));
    match names.filter(|listed| listed.repository() == repository).collect::<Vec<_>>()[..] {
        [Name { digest: Some(digest), .. }] => Some(digest.to_owned()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{hash, stored};

    #[test]
    fn without_containerds_word_the_names_tell_what_came_from_no_registry() {
        let at = |repository: &str| format!("{repository}@{}", hash(9));
        for (names, expected) in [
            (vec!["a.io/app:1".to_owned(), at("a.io/app")], false),
            (vec![at("localhost:5000/app")], false),
            (vec!["localhost/app:1".to_owned(), at("localhost/app"), at("a.io/app")], false),
            (vec!["localhost/app:1".to_owned(), at("localhost/app")], true),
            (vec!["a.io/app:1".to_owned()], true),
            (vec![], true),
        ] {
            let image = stored(1, &names.iter().map(String::as_str).collect::<Vec<_>>());
            assert_eq!(looks_local(&image), expected, "{names:?}");
        }
    }
}
