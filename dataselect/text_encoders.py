"""open_clip's text towers and Hugging Face encoders behind one Protocol."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dataselect.backbones import clip_name, load_clip
from dataselect.devices import fast_dtype
from dataselect.errors import DataselectError
from dataselect.model_names import ModelSpec

MAX_TOKENS = 512
CHARACTERS_PER_TOKEN = 32  # far above any real text's, so cutting here only spares the tokenizer
PAD = -1
LENGTH_STEP = 8
CPU_TOKENS = 384  # in a batch
GPU_TOKENS = 4096


class TextTower(Protocol):
    module: Any

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """int64 [texts, length], cut at the model's limit. PAD marks places that the model can do without."""

    def embed(self, tokens: Tensor) -> Tensor:
        """One vector per text."""


class ClipText:
    def __init__(self, spec: ModelSpec, clip: Any = None) -> None:
        import open_clip

        self.module = load_clip(spec) if clip is None else clip
        self._tokenizer = open_clip.get_tokenizer(clip_name(spec)[0])
        # Such a tower answers at the end token and never looks ahead, so its padding is wasted work.
        self._is_causal = (
            type(self.module) is open_clip.CLIP
            and self.module.attn_mask is not None
            and self.module.text_pool_type == "argmax"
        )

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        tokens = self._tokenizer([text[: MAX_TOKENS * CHARACTERS_PER_TOKEN] for text in texts])
        if not self._is_causal:
            return tokens
        ends = tokens.argmax(1, keepdim=True)
        tokens[torch.arange(tokens.shape[1]) > ends] = PAD
        return tokens[:, : _rounded_up(int(ends.max()) + 1)]

    def embed(self, tokens: Tensor) -> Tensor:
        if not self._is_causal:
            return self.module.encode_text(tokens)
        clip, length = self.module, tokens.shape[1]
        states = clip.token_embedding(tokens.clamp(min=0)) + clip.positional_embedding[:length]
        states = clip.transformer(states, attn_mask=clip.attn_mask[:length, :length])
        ends = clip.ln_final(states[torch.arange(len(tokens)), tokens.argmax(1)])
        projection = clip.text_projection
        if projection is None:
            return ends
        return projection(ends) if isinstance(projection, torch.nn.Linear) else ends @ projection


class HuggingFaceText:
    """The mean of an encoder's last layer over a text's tokens."""

    def __init__(self, spec: ModelSpec) -> None:
        try:
            import transformers
        except ImportError:
            raise DataselectError(
                "Texts need the text extra; run pip install 'dataselect[text]', or use --embeddings."
            ) from None
        transformers.logging.set_verbosity_error()  # the unused weights of a task's head are no news
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(spec.name, trust_remote_code=False)
            self.module = transformers.AutoModel.from_pretrained(
                spec.name, trust_remote_code=False, use_safetensors=True
            ).float()
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise DataselectError(
                f"The text encoder {spec.name} could not be loaded ({cause}); "
                "give --model a Hugging Face encoder or a folder that holds one."
            ) from error
        positions = getattr(self.module.config, "max_position_embeddings", MAX_TOKENS)
        self._limit = min(MAX_TOKENS, self._tokenizer.model_max_length, positions)

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        cut = [text[: MAX_TOKENS * CHARACTERS_PER_TOKEN] for text in texts]
        rows = [
            torch.tensor(ids or [0])
            for ids in self._tokenizer(cut, truncation=True, max_length=self._limit).input_ids
        ]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
        length = min(_rounded_up(tokens.shape[1]), self._limit)
        return F.pad(tokens, (0, length - tokens.shape[1]), value=PAD)

    def embed(self, tokens: Tensor) -> Tensor:
        present = tokens != PAD
        encoder = self.module.get_encoder() if self.module.config.is_encoder_decoder else self.module
        states = encoder(input_ids=tokens.clamp(min=0), attention_mask=present.long()).last_hidden_state
        return (states.float() * present[..., None]).sum(1) / present.sum(1, keepdim=True)


def _rounded_up(length: Any) -> Any:
    return -(-length // LENGTH_STEP) * LENGTH_STEP


class TextEncoder:
    """A frozen text tower on a device, in that device's fastest precision."""

    def __init__(self, tower: TextTower, device: torch.device) -> None:
        self.tower, self.device = tower, device
        self.batch_tokens = CPU_TOKENS if device.type == "cpu" else GPU_TOKENS
        tower.module.requires_grad_(False).eval().to(device)
        for layer in tower.module.modules():  # once here, rather than by autocast in every batch
            if isinstance(layer, torch.nn.Linear):
                layer.to(fast_dtype(device))

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        """Unit vectors. Kernels round by shape, so a text's shape depends on its own length alone."""
        lengths, dtype = _rounded_up((tokens != PAD).sum(1)), fast_dtype(self.device)
        order, parts = lengths.argsort(stable=True), []
        for length in lengths.unique().tolist():
            batch = max(self.batch_tokens // length, 1)
            for rows in order[lengths[order] == length].split(batch):
                filled = rows[torch.arange(batch) % len(rows)]
                with torch.autocast(self.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                    parts.append(self.tower.embed(tokens[filled, :length].to(self.device))[: len(rows)])
        return F.normalize(torch.cat(parts).float(), dim=1)[order.argsort()]
