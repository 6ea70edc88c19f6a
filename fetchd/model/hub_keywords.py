"""What to do in place of the keywords that people know from huggingface_hub and transformers."""

HUB_KEYWORDS = {
    "revision": "Name it in the source, as in hf://org/name@REVISION.",
    "subfolder": "Name it in the source, as in hf://org/name/FOLDER/.",
    "filename": "Name it in the source, as in hf://org/name/FILE.",
    "repo_type": "Name it in the source, as in hf://datasets/org/name.",
    "token": "Set HF_TOKEN, or pass headers=.",
    "force_download": "Pass refresh=True.",
    "local_files_only": "Pass offline=True.",
    "proxies": "Set HTTPS_PROXY.",
    "allow_patterns": "Pass only= to `get` for just those files, or files= to add to the usual.",
    "ignore_patterns": "Pass without= to `get`.",
    "local_dir": "`export` writes a folder of your own.",
}
