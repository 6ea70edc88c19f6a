"""The daemon as a mirror of the Hugging Face Hub. docs/mirror.md says how to use it.

Each file is a cache entry of its own, named hf://ORG/NAME@COMMIT/PATH. `get` and loads link to
those files, and what they fetched is served with no download. With the Hub down, that is served
only if it needed no credentials, or if the daemon lends them. A file that is cached only as an npz
has to be rebuilt, which needs the Hub.

Daemons that share a bucket cost the Hub one download of each public file. The one that fetches it
streams it, and the others answer once they have their copy.
"""
